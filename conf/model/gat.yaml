defaults:
  - base
  - _self_

layer: gat
