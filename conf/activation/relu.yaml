name: relu
