# A database and two workers on one machine. docs/deploy.md says what to put in .env.
services:
  database:
    image: ${POSTGRES_IMAGE:-postgres:17}
    environment:
      POSTGRES_USER: flowcage
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, to letters and digits}
    # For the programs on this machine that submit runs.
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, which stays closed while the database is first being made.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=flowcage]
      interval: 3s
      start_period: 1m
    restart: unless-stopped

  worker:
    image: ${WORKER_IMAGE:-flowcage-worker}
    command: [worker, --config=/etc/flowcage/flowcage.toml, --drain-seconds=120]
    deploy:
      replicas: 2
    depends_on:
      database: {condition: service_healthy}
    # The models' keys.
    env_file: .env
    environment:
      FLOWCAGE_STORE: postgresql://flowcage:${POSTGRES_PASSWORD}@database/flowcage
    volumes:
      - ./flowcage.toml:/etc/flowcage/flowcage.toml:ro
      # Runners start beside the workers. This makes a worker root on the machine.
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    group_add: ["${DOCKER_GROUP:?set it in .env, to the id of the group that owns the Docker socket}"]
    # The drain, and time to hand the runs back and remove their containers.
    stop_grace_period: 150s
    # As the first process, a worker that is still starting would miss its SIGTERM.
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  database:
