"""What the front end and the back ends share. Private, as is every module under `fusion`."""
