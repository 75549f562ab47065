"""`raincap watch`: many cameras on one model, with rules, a log that survives a kill, a webhook and MQTT."""
