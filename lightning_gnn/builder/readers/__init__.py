"""One module for each format of table. Each gives a file's rows as Arrow arrays by column."""
