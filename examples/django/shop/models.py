from django.db import models


class Order(models.Model):
    id = models.TextField(primary_key=True)
    total = models.IntegerField()

    class Meta:
        db_table = "orders"
