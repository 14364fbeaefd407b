_target_: initlab.plutonian_
