_target_: initlab.trunc_normal_
std: 0.02
