name: table
reader: table
optional_keys: [path, target, task, drop, keep, categorical, decimal, header, sheet, encoding,
  date_format, group_column, time_column, test_fraction]
