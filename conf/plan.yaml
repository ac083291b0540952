# fedcrc plan
defaults:
  - check
  - _self_

site: null # which one to project; null is each in turn
more: null # the numbers of further patients to try; null is five that suit the site
