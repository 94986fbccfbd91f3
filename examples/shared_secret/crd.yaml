# Whoever may create a SharedSecret can have any Secret copied, so leave that right to administrators.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sharedsecrets.example.com
spec:
  group: example.com
  names: {kind: SharedSecret, plural: sharedsecrets}
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [source, namespaceSelector]
              properties:
                source:
                  description: The Secret to copy. The copies are deleted while it does not exist.
                  type: object
                  required: [namespace, name]
                  properties:
                    namespace: {type: string, minLength: 1}
                    name: {type: string, minLength: 1}
                namespaceSelector:
                  description: A label selector, as for kubectl. Each matching namespace gets a copy with this object's name.
                  type: string
                  minLength: 1
            status:
              type: object
              properties:
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
