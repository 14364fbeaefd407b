_target_: initlab.init.gpt2.gpt2_
std: 0.02
