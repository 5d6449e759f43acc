"""What `rollbus inspect`, `export`, `report` and `view` show of a recording."""
