"""Loop IR with symbolic indices, to ops on values that a renderer prints one by one."""
