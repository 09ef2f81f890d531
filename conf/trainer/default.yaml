# Any argument of lightning.Trainer may be added.
max_epochs: 10
accelerator: auto
devices: 1
