"""Write: shape the matches as `how` or `dedup` specifies, attach the carried columns, and write the parts."""
