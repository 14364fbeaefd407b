_target_: initlab.xavier_
