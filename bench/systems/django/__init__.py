"""A Django project whose task backend is Headrace."""
