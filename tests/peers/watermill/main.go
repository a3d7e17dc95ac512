// Writes an outbox with Watermill's own publishers, or relays it with Watermill's own forwarder.
//
//	watermill write DATABASE_URL PAYLOAD_TYPE TOPIC FIRST LAST
//	watermill forward DATABASE_URL BROKERS KEY_ENTRY
package main

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	_ "github.com/jackc/pgx/v5/stdlib"
)

var logger watermill.LoggerAdapter = watermill.NopLogger{}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	db := wsql.BeginnerFromStdSQL(must(sql.Open("pgx", os.Args[2])))
	if os.Args[1] == "write" {
		write(db, os.Args[3], os.Args[4], must(strconv.Atoi(os.Args[5])), must(strconv.Atoi(os.Args[6])))
	} else {
		forward(db, os.Args[3], os.Args[4])
	}
}

func write(db wsql.Beginner, payloadType, topic string, first, last int) {
	schema := wsql.DefaultPostgreSQLSchema{GeneratePayloadType: func(string) string { return payloadType }}
	config := wsql.PublisherConfig{SchemaAdapter: schema, AutoInitializeSchema: true}
	publisher := forwarder.NewPublisher(must(wsql.NewPublisher(db, config, logger)), forwarder.PublisherConfig{})
	for n := first; n <= last; n++ {
		check(publisher.Publish(topic, numbered(n)))
	}
}

func numbered(n int) *message.Message {
	payloads := [][]byte{[]byte(fmt.Sprintf(`{"n":  %d}`, n)), {0, 0xff, byte(n)}, {}, nil, []byte("é <&>")}
	msg := message.NewMessage(fmt.Sprintf("message-%d", n), payloads[n%5])
	switch n % 7 {
	case 0:
		msg.Metadata = nil
	case 1:
		msg.Metadata.Set("id", "its own")
	default:
		msg.Metadata.Set("aggregate", fmt.Sprintf("é<%d>", n%101))
		msg.Metadata.Set("traceparent", fmt.Sprintf("00-%032x-%016x-01", n, n))
		msg.Metadata.Set("odd \"name\"", []string{"", "a\x00b\n", "😀\u2028"}[n%3])
	}
	return msg
}

func forward(db wsql.Beginner, brokers, keyEntry string) {
	var marshaler kafka.Marshaler = kafka.DefaultMarshaler{}
	if keyEntry != "" {
		marshaler = kafka.NewWithPartitioningMarshaler(func(_ string, msg *message.Message) (string, error) {
			return msg.Metadata.Get(keyEntry), nil
		})
	}
	subscriber := must(wsql.NewSubscriber(db, wsql.SubscriberConfig{
		SchemaAdapter:    wsql.DefaultPostgreSQLSchema{},
		OffsetsAdapter:   wsql.DefaultPostgreSQLOffsetsAdapter{},
		InitializeSchema: true,
		PollInterval:     20 * time.Millisecond,
	}, logger))
	config := kafka.PublisherConfig{Brokers: strings.Split(brokers, ","), Marshaler: marshaler}
	publisher := must(kafka.NewPublisher(config, logger))
	check(must(forwarder.NewForwarder(subscriber, publisher, logger, forwarder.Config{})).Run(context.Background()))
}
