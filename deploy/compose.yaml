# Edit cameras.toml, then in this folder: docker compose up --detach
services:
  raincap:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    init: true
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      TZ: UTC # the time zone of the rows
    volumes:
      - ./cameras.toml:/config/cameras.toml:ro
      - data:/data
      # - /srv/ftp/yard:/srv/ftp/yard:ro # each folder that a camera uploads to

volumes:
  data:
