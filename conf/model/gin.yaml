defaults:
  - base
  - _self_

layer: gin
