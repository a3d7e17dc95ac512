-- What the consumer has handled. Each consumer group needs an inbox of its own.
CREATE TABLE inbox (
    name       text PRIMARY KEY,
    handled_at timestamptz NOT NULL DEFAULT now()
);

-- It stands for your own tables: the example adds a row for each event that it applies.
CREATE TABLE order_history (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    order_id text,
    event    text
);
