import json

from django.db import connection, transaction

from shop.models import Order


@transaction.atomic
def place_order(order_id: str, total: int) -> None:
    Order.objects.create(id=order_id, total=total)
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO outbox (topic, key, payload) VALUES ('orders', %s, %s)",
            [order_id, json.dumps({"total": total})],
        )
