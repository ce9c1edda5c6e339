from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.events import bus, outbox, placed, viewed
from shop.models import Order
from unibus import InvalidMessage


def item(request, name):
    """No database write goes with this message, so it is published directly."""
    return JsonResponse({"message_id": bus.sync.publish(viewed, name)})


@require_POST
def order(request):
    """The order and its message are committed together, or not at all."""
    try:
        with transaction.atomic():
            row = Order.objects.create(item=request.POST.get("item", "")[:100])
            id = outbox.add(connection, placed, {"order_id": row.id, "item": row.item})
    except InvalidMessage as error:
        return JsonResponse({"error": str(error)}, status=400)
    return JsonResponse({"message_id": id}, status=201)


urlpatterns = [path("items/<name>", item), path("orders", order)]
