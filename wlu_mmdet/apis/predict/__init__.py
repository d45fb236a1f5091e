"""``wlu predict``: detect objects in images, folders and videos."""
