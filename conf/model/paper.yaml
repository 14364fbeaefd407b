# One scalar bias a layer, after the activation: only for reproducing the paper.
name: paper
