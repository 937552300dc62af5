openapi: 3.1.0
info:
  title: Longrein
  version: "1"
  description: Actions from control policies. The /v2 routes are the Open Inference Protocol, with JSON tensors.
security: [{token: []}, {}]
paths:
  /v1/policies:
    get:
      operationId: listPolicies
      summary: Every policy on this server.
      responses:
        4XX: &refused {$ref: "#/components/responses/Refused"}
        "200":
          description: The policies.
          content:
            application/json:
              schema:
                type: object
                required: [policies]
                properties: {policies: {type: array, items: {$ref: "#/components/schemas/Policy"}}}
  /v1/policies/{name}:
    parameters: [&name {$ref: "#/components/parameters/name"}]
    get:
      operationId: getPolicy
      summary: A policy's inputs, action, control period and version.
      responses:
        4XX: *refused
        "200": {description: The policy., content: {application/json: {schema: {$ref: "#/components/schemas/Policy"}}}}
  /v1/policies/{name}/act:
    parameters: [*name]
    post:
      operationId: act
      summary: The action for one observation, or the actions for a batch.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ActRequest"}}}
      responses:
        4XX: *refused
        "200": {description: The answer., content: {application/json: {schema: {$ref: "#/components/schemas/ActAnswer"}}}}
  /v1/policies/{name}/stream:
    parameters: [*name]
    get:
      operationId: stream
      summary: A WebSocket for one control loop. It keeps the hidden state and the version of its episode.
      description: >-
        A binary frame holds the inputs, flattened and in order, as little-endian float32, and is answered by the action
        in the same form. The text frame {"observation": ...} is answered by {"action", "version"}. {"reset": true}
        starts a new episode on the newest version. A bad frame is answered by {"error"}.
      responses:
        4XX: *refused
        "101":
          description: The socket is open.
          headers: {Longrein-Version: {description: The first episode's version., schema: {type: string}}}
  /v2:
    get:
      operationId: serverMetadata
      summary: The server's name and version.
      responses: &object
        4XX: *refused
        "200": {description: As the Open Inference Protocol defines., content: {application/json: {schema: {type: object}}}}
  /v2/health/live:
    get: {operationId: serverLive, summary: Whether the server runs., security: [], responses: *object}
  /v2/health/ready:
    get: {operationId: serverReady, summary: Whether every policy is loaded., security: [], responses: *object}
  /v2/models/{name}:
    parameters: [*name]
    get: {operationId: modelMetadata, summary: A policy's tensors., responses: *object}
  /v2/models/{name}/ready:
    parameters: [*name]
    get: {operationId: modelReady, summary: Whether a policy is loaded., responses: *object}
  /v2/models/{name}/infer:
    parameters: [*name]
    post:
      operationId: infer
      summary: Actions for input tensors.
      requestBody: &tensors
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/InferRequest"}}}
      responses: *object
  /v2/models/{name}/versions/{version}:
    parameters: &versioned [*name, {$ref: "#/components/parameters/version"}]
    get: {operationId: versionMetadata, summary: A version's tensors., responses: *object}
  /v2/models/{name}/versions/{version}/ready:
    parameters: *versioned
    get: {operationId: versionReady, summary: Whether this version is the one served., responses: *object}
  /v2/models/{name}/versions/{version}/infer:
    parameters: *versioned
    post: {operationId: versionInfer, summary: Actions from this version only., requestBody: *tensors, responses: *object}
  /metrics:
    get:
      operationId: metrics
      summary: Prometheus metrics, summed over the replicas.
      responses:
        4XX: *refused
        "200": {description: The metrics., content: {text/plain: {schema: {type: string}}}}
components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: Needed where the server has LONGREIN_TOKEN set.}
  parameters:
    name: {name: name, in: path, required: true, schema: {type: string}, example: default}
    version: {name: version, in: path, required: true, schema: {type: string}}
  responses:
    Refused:
      description: The cause, and no action.
      content: {application/json: {schema: {type: object, required: [error], properties: {error: {type: string}}}}}
  schemas:
    Numbers:
      description: A number, or nested lists of numbers.
      type: [number, boolean, array]
      items: &numbers {$ref: "#/components/schemas/Numbers"}
    Observation:
      description: Numbers, or lists and objects of them, nested as in the environment or keyed by input name. An image may be base64 of its pixels.
      type: [number, boolean, array, object, string]
    State:
      description: The hidden state from the last answer. Null starts an episode, and is the state of a policy that is not recurrent. For a policy with images it is base64 of little-endian float32.
      type: [array, string, "null"]
      items: *numbers
    ActRequest:
      type: object
      additionalProperties: false
      oneOf: [{required: [observation]}, {required: [observations]}]
      properties:
        observation: {$ref: "#/components/schemas/Observation"}
        observations:
          description: A list of observations, or an object with a batch under each key.
          type: [array, object]
          items: {$ref: "#/components/schemas/Observation"}
        state: {$ref: "#/components/schemas/State"}
    ActAnswer:
      type: object
      additionalProperties: false
      required: [version]
      oneOf: [{required: [action, state]}, {required: [actions]}]
      properties:
        action: *numbers
        actions: {type: array, items: *numbers}
        state: {$ref: "#/components/schemas/State"}
        version: {type: string}
    InferRequest:
      type: object
      required: [inputs]
      properties:
        id: {type: string}
        inputs:
          type: array
          items:
            type: object
            required: [name, shape, datatype, data]
            properties:
              name: {type: string}
              shape: &integers {type: array, items: {type: integer}}
              datatype: {type: string}
              data: {type: array, items: *numbers}
        outputs: {type: array, items: {type: object, required: [name], properties: {name: {type: string}}}}
    Policy:
      type: object
      required: [name, version, inputs, action, history, state_size, control_period, env, robot]
      properties:
        name: {type: string}
        version: {type: string, description: A hash of the policy's content.}
        inputs:
          description: In the order of a binary frame.
          type: array
          items:
            type: object
            required: [name, shape, path, categories, start]
            properties:
              name: {type: string}
              shape: *integers
              path: {description: The keys and positions that lead to it., type: array, items: {type: [string, integer]}}
              categories: &categories {<<: *integers, description: How many values each discrete element can take.}
              start: &start {<<: *integers, description: Each discrete element's lowest value.}
              image: {description: Only for an image. The type of its pixels when they are sent as bytes., enum: [uint8, float32]}
        action:
          type: object
          required: [shape, dtype]
          properties:
            shape: *integers
            dtype: {type: string}
            low: &bound {description: In the action's shape; null where there is no bound., type: [array, number, "null"]}
            high: *bound
            categories: *categories
            start: *start
        history: {type: integer, description: How many observations the policy sees. It keeps the earlier ones in its state.}
        state_size: {type: integer, description: 0 for a policy with neither a history nor a recurrent layer.}
        control_period: {type: [number, "null"], description: Seconds between actions.}
        env: {type: [string, "null"]}
        robot:
          description: What a controller needs besides the actions; null if unknown. See docs/policy-file.md.
          type: [object, "null"]
          required: [actuators, observation]
          properties:
            actuators:
              description: For each element of the action, its joint and gains. The target is offset + scale * action.
              type: array
              items: {type: object, required: [joint, control, scale, offset, stiffness, damping, force_limit]}
            observation:
              description: The named parts of a binary frame, counted in values.
              type: array
              items: {type: object, required: [name, start, size, scale]}
