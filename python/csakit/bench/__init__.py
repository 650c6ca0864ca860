"""Times the public calls beside the device's limit and beside other packages."""
