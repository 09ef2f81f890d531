defaults:
  - base
  - _self_

layer: gcn
