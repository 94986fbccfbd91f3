apiVersion: example.com/v1
kind: WebServer
metadata: {name: nginx, namespace: team-a}
spec: {image: "nginx:1.29"}
---
apiVersion: example.com/v1
kind: Website
metadata: {name: shop, namespace: team-a}
spec: {host: shop.example.com, webServer: nginx}
