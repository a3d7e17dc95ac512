package main

import (
	"os"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
)

type event struct {
	Topic   string
	Payload OrderPlaced
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectEvents(t *testing.T, db *pgx.Conn, key string, want ...event) {
	t.Helper()
	rows, err := db.Query(t.Context(), "SELECT topic, payload FROM outbox WHERE key = $1 ORDER BY id", key)
	check(t, err)
	got, err := pgx.CollectRows(rows, pgx.RowToStructByName[event])
	check(t, err)
	if !slices.Equal(got, want) {
		t.Errorf("events of %s = %v, want %v", key, got, want)
	}
}

func TestAnOrderWritesAnEventAndARollbackLeavesNone(t *testing.T) {
	db, err := pgx.Connect(t.Context(), os.Getenv("DATABASE_URL"))
	check(t, err)
	defer db.Close(t.Context())
	tx, err := db.Begin(t.Context())
	check(t, err)

	check(t, PlaceOrder(t.Context(), tx, "test-order", 42))
	expectEvents(t, db, "test-order", event{"orders", OrderPlaced{Total: 42}})

	check(t, tx.Rollback(t.Context()))
	expectEvents(t, db, "test-order")
}
