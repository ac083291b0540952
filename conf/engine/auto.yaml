# Flower's simulation engine where Ray is installed, and otherwise the inline engine.
defaults:
  - ray
  - _self_

name: auto
