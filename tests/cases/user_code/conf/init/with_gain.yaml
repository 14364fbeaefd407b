_target_: user_initializers.with_gain
gain: 4
