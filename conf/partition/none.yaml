# Each site splits its own patients, and is judged on those that it held out.
name: none
