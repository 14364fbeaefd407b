name: sigmoid
