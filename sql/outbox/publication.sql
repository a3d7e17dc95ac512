-- Inserts only: to publish updates or deletes would make them fail on a table with no primary key.
CREATE PUBLICATION {{publication}} FOR TABLE {{table}}
    WITH (publish = 'insert', publish_via_partition_root = true);
