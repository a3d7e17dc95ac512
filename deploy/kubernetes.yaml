# A leader and a standby. docs/deployment.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: walpost
  labels: {app.kubernetes.io/name: walpost}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: walpost}
  template:
    metadata:
      labels: {app.kubernetes.io/name: walpost}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      # A Service named walpost would set variables that begin with WALPOST_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: walpost}
      containers:
        - name: walpost
          # Build it with ./dev release or from the Dockerfile, and push it where your cluster pulls from.
          image: walpost:0.2.0
          args: [run]
          env:
            - {name: WALPOST_DATABASE_URL_FILE, value: /etc/walpost/database-url}
            - {name: WALPOST_KAFKA_CONFIG, value: /etc/walpost/kafka.properties}
            - {name: WALPOST_LISTEN, value: ":9464"}
            - {name: WALPOST_LOG_FORMAT, value: json}
          ports:
            - {name: http, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/walpost, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: walpost, defaultMode: 0440}
        # verify, replay and recover sort here.
        - name: tmp
          emptyDir: {}
