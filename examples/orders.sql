-- The application's own table, for the examples in Go, Java and Node.
CREATE TABLE orders (
    id    text PRIMARY KEY,
    total integer NOT NULL
);
