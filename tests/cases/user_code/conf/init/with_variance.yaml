_target_: user_initializers.with_variance
variance: 2
