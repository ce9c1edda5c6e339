from django.db import migrations, models

from unibus.outbox.django import create_tables


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Order",
            [
                ("id", models.BigAutoField(primary_key=True)),
                ("item", models.CharField(max_length=100)),
            ],
        ),
        create_tables(),
    )
