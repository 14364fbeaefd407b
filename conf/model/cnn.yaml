_target_: initlab.models.cnn.build_cnn
hidden: [25, 25, 25]  # the channels of each convolution
