// Places an order and writes its event, in the database that DATABASE_URL names.
//
//	go run . order-1
package main

import (
	"context"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
)

type OrderPlaced struct {
	Total int `json:"total"`
}

// PlaceOrder writes the order and its event in the caller's transaction.
func PlaceOrder(ctx context.Context, tx pgx.Tx, id string, total int) error {
	_, err := tx.Exec(ctx, "INSERT INTO orders (id, total) VALUES ($1, $2)", id, total)
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, "INSERT INTO outbox (topic, key, payload) VALUES ('orders', $1, $2)",
		id, OrderPlaced{Total: total})
	return err
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: go run . ORDER_ID")
	}
	ctx := context.Background()
	db, err := pgx.Connect(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close(ctx)

	err = pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		return PlaceOrder(ctx, tx, os.Args[1], 42)
	})
	if err != nil {
		log.Fatal(err)
	}
}
