_target_: user_initializers.rebinds
