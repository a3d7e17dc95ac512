-- Changes what version 1 made. The tables and functions that version 2 added come from their definitions.

-- A publication of all tables would refuse the update of the version, as the table has no primary key.
ALTER TABLE walpost.schema_version REPLICA IDENTITY FULL;
