import os

from django.core.wsgi import get_wsgi_application

from shop.events import bus, started

application = get_wsgi_application()

# With --preload this connects before gunicorn forks. Each worker then connects for itself.
bus.sync.publish(started, os.getpid())
