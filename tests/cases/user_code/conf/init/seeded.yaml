_target_: user_initializers.seeded
