AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: towpath, a serverless GitOps promotion engine

Parameters:
  Admins:
    Type: String
    Description: Who may apply and delete resources, and do all else. Separate several with commas.
    AllowedPattern: '( ?(arn:aws[a-z-]*:iam::\d{12}:)?(user|role)/([\w+=.@-]+/)*[\w+=.@-]{1,64}(,(?!$)|$))+'
    ConstraintDescription: must list user/NAME, role/NAME or ARNs that start with arn:aws:iam
  SignOnRoles:
    Type: String
    Default: ""
    Description: Roles whose session names are set by single sign-on, and so count as user names.
    AllowedPattern: '( ?(arn:aws[a-z-]*:iam::\d{12}:)?role/([\w+=.@-]+/)*[\w+=.@-]{1,64}(,(?!$)|$))*'
    ConstraintDescription: must list role/NAME or ARNs that start with arn:aws:iam
  Architecture:
    Type: String
    Default: arm64
    AllowedValues: [arm64, x86_64]
  PollMinutes:
    Type: Number
    Default: 5
    AllowedValues: [1, 2, 5, 10, 15, 30, 60]
    Description: How often each source and Argo CD server is read, in case a webhook was lost.
  WorkerConcurrency:
    Type: Number
    Default: 10
    MinValue: 2
    MaxValue: 1000
    Description: The most invocations at once of each worker. One takes up to ten tasks.
  WebhookConcurrency:
    Type: Number
    Default: 0
    MinValue: 0
    Description: Reserves and caps the public webhook function's concurrency. 0 does neither.
  LogRetentionDays:
    Type: Number
    Default: 30
    AllowedValues: [1, 3, 7, 14, 30, 60, 90, 180, 365, 731, 1827, 3653]
  AlarmTopic:
    Type: String
    Default: ""
    Description: The ARN of an SNS topic to tell when an alarm starts or ends.
  EcrRepositories:
    Type: CommaDelimitedList
    Default: "*"
    Description: The ARNs of the ECR repositories that may be read, in any region or account.
  SecretsKey:
    Type: String
    Default: ""
    Description: The ARN of the KMS key that encrypts the secrets, unless that is AWS's own.
  Subnets:
    Type: CommaDelimitedList
    Default: ""
    Description: Private subnets with a way out, to reach a private Argo CD, Git host or registry.
  SecurityGroups:
    Type: CommaDelimitedList
    Default: ""
    Description: The security groups that go with Subnets.

Conditions:
  InVpc: !Not [!Equals [!Join ["", !Ref Subnets], ""]]
  HasAlarmTopic: !Not [!Equals [!Ref AlarmTopic, ""]]
  HasSecretsKey: !Not [!Equals [!Ref SecretsKey, ""]]
  CapsWebhook: !Not [!Equals [!Ref WebhookConcurrency, "0"]]

Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    CodeUri: ../target/lambda/towpath-lambda/
    Architectures: [!Ref Architecture]
    LoggingConfig:
      LogFormat: JSON
      LogGroup: !Ref Logs
    Environment:
      Variables:
        TOWPATH_STACK: !Ref AWS::StackName
        TOWPATH_TABLE: !Ref Table
        TOWPATH_RECONCILE_QUEUE: !Ref ReconcileQueue
        TOWPATH_PROMOTE_QUEUE: !Ref PromoteQueue
        TOWPATH_RENDER_BUCKET: !Ref RenderBucket

Resources:
  # State

  Table:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}
        - {AttributeName: dueShard, AttributeType: S}
        - {AttributeName: dueAt, AttributeType: "N"}
      KeySchema:
        - {AttributeName: pk, KeyType: HASH}
        - {AttributeName: sk, KeyType: RANGE}
      GlobalSecondaryIndexes:
        - IndexName: due
          KeySchema:
            - {AttributeName: dueShard, KeyType: HASH}
            - {AttributeName: dueAt, KeyType: RANGE}
          Projection: {ProjectionType: KEYS_ONLY}
      TimeToLiveSpecification: {AttributeName: expiresAt, Enabled: true}
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}

  # The visibility timeout is six times the worker's timeout. A crashed worker's task does not wait
  # for it: the scheduler resends the task's message when its lease expires.
  ReconcileQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: 720
      SqsManagedSseEnabled: true
      RedrivePolicy: {deadLetterTargetArn: !GetAtt DeadLetterQueue.Arn, maxReceiveCount: 5}

  PromoteQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: 1080
      SqsManagedSseEnabled: true
      RedrivePolicy: {deadLetterTargetArn: !GetAtt DeadLetterQueue.Arn, maxReceiveCount: 5}

  DeadLetterQueue:
    Type: AWS::SQS::Queue
    Properties:
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true

  # Temporarily stores a tree or its manifests when they exceed the invocation payload limit.
  RenderBucket:
    Type: AWS::S3::Bucket
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules: [{Id: leftovers, Status: Enabled, ExpirationInDays: 1}]

  # One log group, so that one query traces a release through every function.
  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /towpath/${AWS::StackName}
      RetentionInDays: !Ref LogRetentionDays

  # Functions. The CLI and the workers find `api` and `render` by these names.

  Webhook:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Sub ${AWS::StackName}-webhook
      Description: Authenticates webhooks and enqueues their tasks
      Role: !GetAtt WebhookRole.Arn
      MemorySize: 256
      Timeout: 20
      ReservedConcurrentExecutions: !If [CapsWebhook, !Ref WebhookConcurrency, !Ref AWS::NoValue]
      Environment:
        Variables: {TOWPATH_FUNCTION: webhook}
      Events:
        EcrPush:
          Type: EventBridgeRule
          Properties:
            Pattern:
              source: [aws.ecr]
              detail-type: [ECR Image Action]
              detail: {action-type: [PUSH], result: [SUCCESS]}

  # Senders cannot sign requests with IAM, so each Receiver's secret authenticates them.
  WebhookUrl:
    Type: AWS::Lambda::Url
    Properties:
      TargetFunctionArn: !GetAtt Webhook.Arn
      AuthType: NONE

  WebhookUrlPermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref Webhook
      Principal: "*"
      Action: lambda:InvokeFunctionUrl
      FunctionUrlAuthType: NONE

  # Without its condition, anyone could invoke the function directly with a forged ECR event.
  WebhookInvokePermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref Webhook
      Principal: "*"
      Action: lambda:InvokeFunction
      InvokedViaFunctionUrl: true

  # A worker delays work by sending itself a message, which Lambda would detect as a recursive loop.
  # The function timeout is also how long a task stays leased after a crash.
  Reconcile:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Sub ${AWS::StackName}-reconcile
      Description: Reads sources, assesses health and starts promotions
      Role: !GetAtt ReconcileRole.Arn
      MemorySize: 256
      Timeout: 120
      RecursiveLoop: Allow
      VpcConfig: !If
        - InVpc
        - {SubnetIds: !Ref Subnets, SecurityGroupIds: !Ref SecurityGroups}
        - !Ref AWS::NoValue
      Environment:
        Variables: {TOWPATH_FUNCTION: reconcile}
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt ReconcileQueue.Arn
            BatchSize: 10
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: !Ref WorkerConcurrency}

  # Timeout and memory are sized to fetch a full tree and wait for `render`.
  Promote:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Sub ${AWS::StackName}-promote
      Description: Writes to Git and Argo CD
      Role: !GetAtt PromoteRole.Arn
      MemorySize: 512
      Timeout: 180
      RecursiveLoop: Allow
      VpcConfig: !If
        - InVpc
        - {SubnetIds: !Ref Subnets, SecurityGroupIds: !Ref SecurityGroups}
        - !Ref AWS::NoValue
      Environment:
        Variables: {TOWPATH_FUNCTION: promote}
      Events:
        Messages:
          Type: SQS
          Properties:
            Queue: !GetAtt PromoteQueue.Arn
            BatchSize: 10
            FunctionResponseTypes: [ReportBatchItemFailures]
            ScalingConfig: {MaximumConcurrency: !Ref WorkerConcurrency}

  Schedule:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Sub ${AWS::StackName}-schedule
      Description: Resends overdue tasks and starts the polls
      Role: !GetAtt ScheduleRole.Arn
      MemorySize: 128
      Timeout: 50
      # No retries: the next scheduled run does the same work.
      EventInvokeConfig: {MaximumRetryAttempts: 0, MaximumEventAgeInSeconds: 60}
      Environment:
        Variables:
          TOWPATH_FUNCTION: schedule
          TOWPATH_POLL_INTERVAL: !Sub ${PollMinutes}m
      Events:
        Minute:
          Type: Schedule
          Properties: {Schedule: rate(1 minute)}

  Api:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Sub ${AWS::StackName}-api
      Description: One JSON command in, one JSON response out
      Role: !GetAtt ApiRole.Arn
      MemorySize: 512
      Timeout: 120
      VpcConfig: !If
        - InVpc
        - {SubnetIds: !Ref Subnets, SecurityGroupIds: !Ref SecurityGroups}
        - !Ref AWS::NoValue
      Environment:
        Variables:
          TOWPATH_FUNCTION: api
          TOWPATH_PARTITION: !Ref AWS::Partition
          TOWPATH_ACCOUNT: !Ref AWS::AccountId
          TOWPATH_ADMINS: !Ref Admins
          TOWPATH_SIGN_ON_ROLES: !Ref SignOnRoles

  # 1,769 MB allocates one full vCPU.
  Render:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Sub ${AWS::StackName}-render
      Description: Runs helm, kustomize and ytt
      Role: !GetAtt RenderRole.Arn
      MemorySize: 1769
      Timeout: 90
      RecursiveLoop: Allow
      Layers: [!Ref Programs]
      Environment:
        Variables: {TOWPATH_FUNCTION: render}

  Programs:
    Type: AWS::Serverless::LayerVersion
    Properties:
      LayerName: !Sub ${AWS::StackName}-programs
      Description: helm, kustomize and ytt
      ContentUri: ../target/lambda/layer/
      RetentionPolicy: Delete

  # Roles

  WebhookRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [!Ref LoggingPolicy, !Ref EnqueuePolicy]
      Policies:
        - PolicyName: webhook
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:Query]
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [meta, "resource#Receiver", applications, "pull#*"]
              - Effect: Allow
                Action: dynamodb:UpdateItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike: {dynamodb:LeadingKeys: ["task#*"]}
              - Effect: Allow
                Action: dynamodb:PutItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike: {dynamodb:LeadingKeys: [deliveries]}
              - Effect: Allow
                Action: [secretsmanager:GetSecretValue, ssm:GetParameter]
                Resource:
                  - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/receivers/*
                  - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${AWS::StackName}/receivers/*

  ReconcileRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [!Ref LoggingPolicy, !Ref EnqueuePolicy, !Ref EnginePolicy, !Ref WorkerLimitsPolicy]
      Policies:
        - PolicyName: queue
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt ReconcileQueue.Arn

  PromoteRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns:
        - !Ref LoggingPolicy
        - !Ref EnqueuePolicy
        - !Ref EnginePolicy
        - !Ref WorkerLimitsPolicy
        - !Ref RenderingPolicy
      Policies:
        - PolicyName: queue
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt PromoteQueue.Arn

  ScheduleRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [!Ref LoggingPolicy, !Ref EnqueuePolicy]
      Policies:
        - PolicyName: schedule
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: dynamodb:Query
                Resource: !Sub ${Table.Arn}/index/due
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:Query]
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [meta, sources, "resource#Connection"]

  ApiRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [!Ref LoggingPolicy, !Ref EnqueuePolicy, !Ref EnginePolicy, !Ref RenderingPolicy]

  # This function runs tools on untrusted repository contents, so it can only write logs.
  RenderRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [!Ref LoggingPolicy]

  # Policies shared by several roles

  LoggingPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [logs:CreateLogStream, logs:PutLogEvents]
            Resource: !GetAtt Logs.Arn

  EnqueuePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: sqs:SendMessage
            Resource: [!GetAtt ReconcileQueue.Arn, !GetAtt PromoteQueue.Arn]

  EnginePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # A transaction is authorised by the actions in it.
          - Effect: Allow
            Action:
              - dynamodb:GetItem
              - dynamodb:BatchGetItem
              - dynamodb:Query
              - dynamodb:PutItem
              - dynamodb:UpdateItem
              - dynamodb:DeleteItem
              - dynamodb:ConditionCheckItem
            Resource: !GetAtt Table.Arn
          - Effect: Allow
            Action: [secretsmanager:GetSecretValue, ssm:GetParameter]
            Resource:
              - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/*
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${AWS::StackName}/*
          - Effect: Deny
            Action: [secretsmanager:GetSecretValue, ssm:GetParameter]
            Resource:
              - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/receivers/*
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${AWS::StackName}/receivers/*
          - Effect: Allow
            Action: ecr:GetAuthorizationToken
            Resource: "*"
          - Effect: Allow
            Action: [ecr:ListImages, ecr:BatchGetImage, ecr:BatchCheckLayerAvailability, ecr:GetDownloadUrlForLayer]
            Resource: !Ref EcrRepositories
          # Lambda uses these to attach a function to the VPC. The function's own code may not.
          - !If
            - InVpc
            - Effect: Allow
              Action:
                - ec2:CreateNetworkInterface
                - ec2:DescribeNetworkInterfaces
                - ec2:DescribeSubnets
                - ec2:DeleteNetworkInterface
                - ec2:AssignPrivateIpAddresses
                - ec2:UnassignPrivateIpAddresses
              Resource: "*"
              Condition:
                "Null": {lambda:SourceFunctionArn: "true"}
            - !Ref AWS::NoValue

  # Only `api` may change credential scopes, promotion permissions, freezes and blocks. Workers may
  # append to the audit log, as they record the end of promotions.
  WorkerLimitsPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Action: [dynamodb:PutItem, dynamodb:UpdateItem, dynamodb:DeleteItem]
            Resource: !GetAtt Table.Arn
            Condition:
              ForAnyValue:StringLike:
                dynamodb:LeadingKeys:
                  - "resource#Connection"
                  - "resource#Receiver"
                  - "resource#Group"
                  - "resource#PromotionPolicy"
                  - "resource#Freeze"
                  - "resource#Notifier"
                  - blocks
          - Effect: Deny
            Action: [dynamodb:UpdateItem, dynamodb:DeleteItem]
            Resource: !GetAtt Table.Arn
            Condition:
              ForAnyValue:StringLike:
                dynamodb:LeadingKeys: [audit]

  RenderingPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: lambda:InvokeFunction
            Resource: !GetAtt Render.Arn
          - Effect: Allow
            Action: [s3:PutObject, s3:GetObject, s3:DeleteObject]
            Resource: !Sub ${RenderBucket.Arn}/*

  SecretsKeyPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: HasSecretsKey
    Properties:
      Roles: [!Ref WebhookRole, !Ref ReconcileRole, !Ref PromoteRole, !Ref ApiRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: kms:Decrypt
            Resource: !Ref SecretsKey
            Condition:
              StringEquals:
                kms:ViaService:
                  - !Sub secretsmanager.${AWS::Region}.amazonaws.com
                  - !Sub ssm.${AWS::Region}.amazonaws.com

  # Policies for users

  UserPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Send commands to towpath. Changes also need a PromotionPolicy, or to be an admin.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: lambda:InvokeFunction
            Resource: !GetAtt Api.Arn

  OperatorPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Send commands to towpath, set its secrets, and read its log and dead letters.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: lambda:InvokeFunction
            Resource: !GetAtt Api.Arn
          - Effect: Allow
            Action:
              - secretsmanager:CreateSecret
              - secretsmanager:PutSecretValue
              - secretsmanager:DeleteSecret
              - ssm:PutParameter
              - ssm:DeleteParameter
            Resource:
              - !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/*
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${AWS::StackName}/*
          - !If
            - HasSecretsKey
            - Effect: Allow
              Action: [kms:Encrypt, kms:Decrypt, kms:GenerateDataKey]
              Resource: !Ref SecretsKey
              Condition:
                StringEquals:
                  kms:ViaService:
                    - !Sub secretsmanager.${AWS::Region}.amazonaws.com
                    - !Sub ssm.${AWS::Region}.amazonaws.com
            - !Ref AWS::NoValue
          - Effect: Allow
            Action: [logs:FilterLogEvents, logs:StartQuery, logs:GetQueryResults]
            Resource: !GetAtt Logs.Arn
          - Effect: Allow
            Action: [sqs:ReceiveMessage, sqs:GetQueueAttributes, sqs:PurgeQueue]
            Resource: !GetAtt DeadLetterQueue.Arn
          - Effect: Allow
            Action: cloudformation:DescribeStacks
            Resource: !Ref AWS::StackId

  # Alarms. docs/guides/alarms.md has the runbook for each.

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-dead-letters
      AlarmDescription: A message failed five times. See docs/guides/alarms.md.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt DeadLetterQueue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: ignore
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]

  # One metric for all functions, as an alarm is billed per metric. A function logs its own errors,
  # and Lambda reports timeouts and crashes.
  ErrorsFilter:
    Type: AWS::Logs::MetricFilter
    Properties:
      LogGroupName: !Ref Logs
      FilterPattern: >-
        { $.level = "ERROR" || $.record.status = "error" || $.record.status = "failure" ||
        $.record.status = "timeout" }
      MetricTransformations:
        - {MetricNamespace: towpath, MetricName: !Sub "${AWS::StackName}-errors", MetricValue: "1"}

  ErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-errors
      AlarmDescription: A function failed or timed out, or a webhook was not taken. See docs/guides/alarms.md.
      Namespace: towpath
      MetricName: !Sub ${AWS::StackName}-errors
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]

  OverdueAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-overdue
      AlarmDescription: A task is over five minutes late, or the schedule has stopped. See docs/guides/alarms.md.
      Namespace: towpath
      MetricName: OldestOverdueTask
      Dimensions: [{Name: Stack, Value: !Ref AWS::StackName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300
      TreatMissingData: breaching
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]
      OKActions: !If [HasAlarmTopic, [!Ref AlarmTopic], !Ref AWS::NoValue]

Outputs:
  WebhookUrl:
    Description: Add a Receiver's name to this, and give it to the sender.
    Value: !Sub ${WebhookUrl.FunctionUrl}hooks/
  Audience:
    Description: The --cluster-name for `aws eks get-token`.
    Value: !Sub towpath-${AWS::AccountId}-${AWS::Region}-${AWS::StackName}
  ApiFunction:
    Description: The --function-name for `aws lambda invoke`.
    Value: !Ref Api
  UserPolicy:
    Description: Attach this to whoever uses the CLI.
    Value: !Ref UserPolicy
  OperatorPolicy:
    Description: Attach this to whoever sets secrets and responds to alarms.
    Value: !Ref OperatorPolicy
  EcrReaders:
    Description: The roles to name in the policy of an ECR repository in another account.
    Value: !Sub ${ReconcileRole.Arn},${PromoteRole.Arn},${ApiRole.Arn}
  DeadLetterQueue:
    Value: !Ref DeadLetterQueue
  Table:
    Description: It is kept when the stack is deleted.
    Value: !Ref Table
