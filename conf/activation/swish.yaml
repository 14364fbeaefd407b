name: swish
