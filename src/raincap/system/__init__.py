"""What raincap needs of the machine: safe files, downloads, devices and addresses."""
