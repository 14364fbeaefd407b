_target_: initlab.init.fixup.fixup_
