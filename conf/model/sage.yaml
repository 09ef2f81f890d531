defaults:
  - base
  - _self_

layer: sage
