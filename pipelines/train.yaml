# PIPELINE DEFINITION
# Name: trainlane
# Description: Download data, shard it once, train on several nodes, evaluate, and publish what passes the gate.
# Inputs:
#    accelerator: str [Default: '']
#    batch_size: int [Default: 0.0]
#    dataset: str [Default: '']
#    epochs: int [Default: 0.0]
#    image: str [Default: 'trainlane']
#    learning_rate: float [Default: 0.0]
#    model: str [Default: '']
#    name: str [Default: '']
#    nodes: int [Default: 0.0]
#    overrides: str [Default: '']
#    procs_per_node: int [Default: 0.0]
#    recipe: str [Default: 'quickstart']
#    volume: str [Default: 'trainlane']
components:
  comp-download:
    executorLabel: exec-download
    inputDefinitions:
      parameters:
        ticket:
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
      parameters:
        ticket:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        confusion_matrix:
          artifactType:
            schemaTitle: system.ClassificationMetrics
            schemaVersion: 0.0.1
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
  comp-plan:
    executorLabel: exec-plan
    inputDefinitions:
      parameters:
        accelerator:
          parameterType: STRING
        batch_size:
          parameterType: NUMBER_INTEGER
        dataset:
          parameterType: STRING
        epochs:
          parameterType: NUMBER_INTEGER
        learning_rate:
          parameterType: NUMBER_DOUBLE
        model:
          parameterType: STRING
        name:
          parameterType: STRING
        nodes:
          parameterType: NUMBER_INTEGER
        overrides:
          parameterType: STRING
        procs_per_node:
          parameterType: NUMBER_INTEGER
        recipe:
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-promote:
    executorLabel: exec-promote
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
      parameters:
        ticket:
          parameterType: STRING
  comp-shard:
    executorLabel: exec-shard
    inputDefinitions:
      parameters:
        downloads:
          parameterType: STRING
        ticket:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      artifacts:
        dataset:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
      parameters:
        downloads:
          parameterType: STRING
        ticket:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-download:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          exec env _KFP_RUNTIME=true python3 -P -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef download(ticket: str) -> str:\n    \"\"\"Fetch the data and the\
          \ starting weights, unless the workspace has them.\"\"\"\n    from trainlane.stages\
          \ import download\n\n    return download.download(ticket)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.25
          memoryRequest: 0.25
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          exec env _KFP_RUNTIME=true python3 -P -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(\n    ticket: str,\n    dataset: Input[Dataset],\n \
          \   model: Input[Model],\n    metrics: Output[Metrics],\n    confusion_matrix:\
          \ Output[ClassificationMetrics],\n    report: Output[HTML],\n) -> None:\n\
          \    \"\"\"Evaluate the exported model on the nodes, and write the report.\"\
          \"\"\n    from trainlane.stages import evaluate, pointers\n\n    data, trained\
          \ = pointers.DatasetPointer.read(dataset), pointers.ModelPointer.read(model)\n\
          \    scores = evaluate.evaluate(ticket, data, trained, report)\n    metrics.metadata.update(scores.scalars)\n\
          \    if scores.classes:\n        confusion_matrix.log_confusion_matrix(scores.classes,\
          \ scores.matrix)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.25
          memoryRequest: 0.25
    exec-plan:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - plan
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          exec env _KFP_RUNTIME=true python3 -P -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef plan(\n    recipe: str,\n    overrides: str,\n    name: str,\n\
          \    dataset: str,\n    model: str,\n    nodes: int,\n    procs_per_node:\
          \ int,\n    accelerator: str,\n    epochs: int,\n    batch_size: int,\n\
          \    learning_rate: float,\n) -> str:\n    \"\"\"Merge and check the settings,\
          \ and claim the run's folder.\"\"\"\n    form = dict(locals())\n    from\
          \ trainlane.stages import plan\n\n    return plan.plan(form.pop(\"recipe\"\
          ), form.pop(\"overrides\"), form.pop(\"name\"), form)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.25
          memoryRequest: 0.25
    exec-promote:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - promote
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          exec env _KFP_RUNTIME=true python3 -P -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef promote(ticket: str, dataset: Input[Dataset], model: Input[Model])\
          \ -> None:\n    \"\"\"Publish the model if it passes the gate.\"\"\"\n \
          \   from trainlane.stages import pointers, promote\n\n    promote.promote(ticket,\
          \ pointers.DatasetPointer.read(dataset), pointers.ModelPointer.read(model))\n\
          \n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.25
          memoryRequest: 0.25
    exec-shard:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - shard
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          exec env _KFP_RUNTIME=true python3 -P -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef shard(ticket: str, downloads: str, dataset: Output[Dataset])\
          \ -> None:\n    \"\"\"Write the data as WebDataset shards, unless the workspace\
          \ has them.\"\"\"\n    from trainlane.data.text import tokenizer\n    from\
          \ trainlane.stages import shard\n\n    tokenizer.load_without_torch()\n\
          \    shard.shard(ticket, downloads).publish(dataset)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.25
          memoryRequest: 0.25
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          exec env _KFP_RUNTIME=true python3 -P -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(ticket: str, downloads: str, dataset: Input[Dataset], model:\
          \ Output[Model]) -> None:\n    \"\"\"Train on the nodes, and export the\
          \ model.\"\"\"\n    from trainlane.stages import pointers, train\n\n   \
          \ train.train(ticket, downloads, pointers.DatasetPointer.read(dataset)).publish(model)\n\
          \n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.25
          memoryRequest: 0.25
pipelineInfo:
  description: Download data, shard it once, train on several nodes, evaluate, and
    publish what passes the gate.
  name: trainlane
root:
  dag:
    tasks:
      download:
        cachingOptions: {}
        componentRef:
          name: comp-download
        dependentTasks:
        - plan
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            ticket:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: plan
        taskInfo:
          name: download
      evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - plan
        - shard
        - train
        inputs:
          artifacts:
            dataset:
              taskOutputArtifact:
                outputArtifactKey: dataset
                producerTask: shard
            model:
              taskOutputArtifact:
                outputArtifactKey: model
                producerTask: train
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            ticket:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: plan
        taskInfo:
          name: evaluate
      plan:
        cachingOptions: {}
        componentRef:
          name: comp-plan
        inputs:
          parameters:
            accelerator:
              componentInputParameter: accelerator
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            batch_size:
              componentInputParameter: batch_size
            dataset:
              componentInputParameter: dataset
            epochs:
              componentInputParameter: epochs
            learning_rate:
              componentInputParameter: learning_rate
            model:
              componentInputParameter: model
            name:
              componentInputParameter: name
            nodes:
              componentInputParameter: nodes
            overrides:
              componentInputParameter: overrides
            pipelinechannel--image:
              componentInputParameter: image
            procs_per_node:
              componentInputParameter: procs_per_node
            recipe:
              componentInputParameter: recipe
        taskInfo:
          name: plan
      promote:
        cachingOptions: {}
        componentRef:
          name: comp-promote
        dependentTasks:
        - evaluate
        - plan
        - shard
        - train
        inputs:
          artifacts:
            dataset:
              taskOutputArtifact:
                outputArtifactKey: dataset
                producerTask: shard
            model:
              taskOutputArtifact:
                outputArtifactKey: model
                producerTask: train
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            ticket:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: plan
        taskInfo:
          name: promote
      shard:
        cachingOptions: {}
        componentRef:
          name: comp-shard
        dependentTasks:
        - download
        - plan
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            downloads:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: download
            pipelinechannel--image:
              componentInputParameter: image
            ticket:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: plan
        taskInfo:
          name: shard
      train:
        cachingOptions: {}
        componentRef:
          name: comp-train
        dependentTasks:
        - download
        - plan
        - shard
        inputs:
          artifacts:
            dataset:
              taskOutputArtifact:
                outputArtifactKey: dataset
                producerTask: shard
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            downloads:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: download
            pipelinechannel--image:
              componentInputParameter: image
            ticket:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: plan
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      accelerator:
        defaultValue: ''
        description: cpu, nvidia or amd. Empty keeps the recipe's.
        isOptional: true
        parameterType: STRING
      batch_size:
        defaultValue: 0.0
        description: Samples that one process handles at a time. 0 keeps the recipe's.
        isOptional: true
        parameterType: NUMBER_INTEGER
      dataset:
        defaultValue: ''
        description: A URL, or a path in the workspace. Empty keeps the recipe's.
        isOptional: true
        parameterType: STRING
      epochs:
        defaultValue: 0.0
        description: Passes over the training data. 0 keeps the recipe's.
        isOptional: true
        parameterType: NUMBER_INTEGER
      image:
        defaultValue: trainlane
        description: The Trainlane image for the steps and the training nodes.
        isOptional: true
        parameterType: STRING
      learning_rate:
        defaultValue: 0.0
        description: The peak learning rate. 0 keeps the recipe's.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      model:
        defaultValue: ''
        description: The model's name. Empty keeps the recipe's.
        isOptional: true
        parameterType: STRING
      name:
        defaultValue: ''
        description: The run's folder. The same name again continues that run. Empty,
          or ending in *, it is new each time.
        isOptional: true
        parameterType: STRING
      nodes:
        defaultValue: 0.0
        description: The number of nodes. 0 keeps the recipe's.
        isOptional: true
        parameterType: NUMBER_INTEGER
      overrides:
        defaultValue: ''
        description: Settings as key=value, separated by spaces or lines. They outrank
          all other fields.
        isOptional: true
        parameterType: STRING
      procs_per_node:
        defaultValue: 0.0
        description: Processes on each node, one for each GPU. 0 keeps the recipe's.
        isOptional: true
        parameterType: NUMBER_INTEGER
      recipe:
        defaultValue: quickstart
        description: A shipped recipe's name, the path of a YAML file in the workspace,
          or YAML text.
        isOptional: true
        parameterType: STRING
      volume:
        defaultValue: trainlane
        description: The PVC that holds the workspace. More than one node needs ReadWriteMany.
        isOptional: true
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-download:
          pvcMount:
          - componentInputParameter: volume
            mountPath: /workspace
            pvcNameParameter:
              componentInputParameter: volume
        exec-evaluate:
          pvcMount:
          - componentInputParameter: volume
            mountPath: /workspace
            pvcNameParameter:
              componentInputParameter: volume
        exec-plan:
          pvcMount:
          - componentInputParameter: volume
            mountPath: /workspace
            pvcNameParameter:
              componentInputParameter: volume
        exec-promote:
          pvcMount:
          - componentInputParameter: volume
            mountPath: /workspace
            pvcNameParameter:
              componentInputParameter: volume
        exec-shard:
          pvcMount:
          - componentInputParameter: volume
            mountPath: /workspace
            pvcNameParameter:
              componentInputParameter: volume
        exec-train:
          pvcMount:
          - componentInputParameter: volume
            mountPath: /workspace
            pvcNameParameter:
              componentInputParameter: volume
