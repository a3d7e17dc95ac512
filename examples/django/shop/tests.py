from django.db import connection, transaction
from django.test import TestCase

from shop.orders import place_order


def events(key: str) -> list[tuple[str, object]]:
    with connection.cursor() as cursor:
        cursor.execute("SELECT topic, payload FROM outbox WHERE key = %s ORDER BY id", [key])
        return cursor.fetchall()


class PlaceOrderTest(TestCase):
    def test_an_order_writes_an_event(self) -> None:
        place_order("order-1", 42)
        self.assertEqual(events("order-1"), [("orders", {"total": 42})])

    def test_a_rollback_leaves_no_event(self) -> None:
        with self.assertRaises(RuntimeError), transaction.atomic():
            place_order("order-1", 42)
            raise RuntimeError("the payment was refused")
        self.assertEqual(events("order-1"), [])
