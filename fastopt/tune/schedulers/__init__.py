"""Schedulers read the finished trials and propose new ones. They neither run nor store anything."""
