"""What the rest of the application publishes, with the endpoint's id as the key."""

from pydantic import BaseModel, HttpUrl, JsonValue

from unibus import Topic


class Webhook(BaseModel):
    tenant: str
    url: HttpUrl
    event: JsonValue


webhooks = Topic("webhooks", Webhook, ordered=True)
