# A bias for each unit, before the activation, as in nn.Linear.
name: standard
